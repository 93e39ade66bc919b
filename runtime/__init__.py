"""What attention and compilation share. Knows torch, and nothing else of ours."""
