"""Relations described as terms, and run on the fused operators in batches."""
