"""Projects: the images and boxes from which the editor builds a bank."""
