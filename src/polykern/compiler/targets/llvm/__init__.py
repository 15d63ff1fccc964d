"""The emitter that the targets built on LLVM share."""
