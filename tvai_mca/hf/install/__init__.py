"""Every patch of another library, and nothing else."""
