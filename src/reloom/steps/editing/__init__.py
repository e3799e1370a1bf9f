"""`reloom edit`: steps that give a model another shape. Each is a file here, and a line of `edits.Edits.applied`."""
