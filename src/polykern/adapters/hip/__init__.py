"""AMD's GPUs through HIP: a second table for `cuda_like`, with ROCm's linker and C++ compiler."""
