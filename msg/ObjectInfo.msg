# An object in the memory.
uint64 id                              # never changes
string name
string kind                            # "taught" or "discovered"
uint32 views
float64 last_seen                      # the stamp, in seconds, of the last frame in which it was tracked; NaN if none
sensor_msgs/CompressedImage thumbnail  # JPEG; empty unless requested
