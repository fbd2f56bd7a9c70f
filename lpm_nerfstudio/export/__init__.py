"""What is made from a trained run for other programs: files of Gaussians, meshes and films."""
