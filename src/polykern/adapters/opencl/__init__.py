"""OpenCL 1.2 and later, through the ICD loader. docs/opencl.md says how memory works on each driver."""
