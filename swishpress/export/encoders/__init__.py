"""One encoder for each `WeightFormat`. `export.writer` maps the formats to them."""
