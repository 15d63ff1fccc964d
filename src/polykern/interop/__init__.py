"""Arrays of other libraries. No module here imports a library that the program has not imported."""
