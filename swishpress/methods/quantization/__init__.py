"""Post-training quantization: `bit_widths` chooses the formats, and `quantizer` rounds the weights to them."""
