"""Operations on images, depth maps and boxes."""
