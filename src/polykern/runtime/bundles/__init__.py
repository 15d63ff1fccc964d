"""Kernels compiled ahead of time. `building` writes a `container`, and `loading` reads it.

The container's index is JSON. A section is named by its number.

    index      {"writer": polykern's version, "abi": spec.IMAGE_ABI, "kernels": {attribute: kernel}}
    kernel     {"name", "parameters": [[name, annotation]], "defaults": [value], "signatures": [signature]}
    signature  {"rank", "arguments": [type], "local_size", "ir": section, "images": [images]}
    images     {"target": [name, processor, features, triple], "variants": [[plan section, image section]]}

`demands` describes an annotation, `values` a value and a type, and `compiler.ir.serial_format` the IR.
All that is permanent. The variants alone mean something only to a release with the same "abi".
"""
