"""Reports what the compiler chose, and how fast each kernel runs."""
