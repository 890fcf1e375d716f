# A downscaled frame without annotations, and its detections.
sensor_msgs/CompressedImage image  # JPEG, at most 640 pixels a side
DetectionArray result              # in the pixels of the full frame
