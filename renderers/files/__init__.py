"""Files of pixels, as people save them: images, stacks and videos."""
