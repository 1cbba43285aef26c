"""Reading and changing ComfyUI's workflows as data. Nothing here runs a node or opens a model."""
