"""Files, folders and datasets, read as documents and conversations."""
