from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
