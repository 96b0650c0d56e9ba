def write_text_files(directory, contents_by_path):
    for relative_path, content in contents_by_path.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
