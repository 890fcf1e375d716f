"""The pixel values of an instance map, (height, width) uint8. The object at index k has the code k + 1."""

UNLABELED_CODE = 0  # the table, or the border around a warped photo
HAND_CODE = 254  # a hand, a gripper or an arm
BACKGROUND_CODE = 255  # a photo, which may contain objects without a label
CODE_COUNT = 256
NO_IDENTITY = -1  # the identity of each code that is not an object
