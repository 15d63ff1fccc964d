"""Functions from IR to IR, one to a file. `pipeline` lists them in order."""
