"""What is wrong with a photograph and not with the scene: exposure, passers-by, blur and pose."""
