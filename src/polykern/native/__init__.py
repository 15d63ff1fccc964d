"""Writing, compiling and loading LLVM IR: shared by the compiler's targets, the launcher and adapters."""
