"""What a model's tensor names tell: its family, its parts and the role of each layer."""
