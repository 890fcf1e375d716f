# The detections in one frame. Published for every processed frame, even if there are none.
std_msgs/Header header  # the image's header, unchanged
string camera           # the image's topic
uint32 width            # the image's size in pixels
uint32 height
Detection[] detections
