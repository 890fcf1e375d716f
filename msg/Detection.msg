# One object instance in one frame.
string TAUGHT="taught"
string DISCOVERED="discovered"
string UNKNOWN="unknown"

string name                           # empty when unknown
string kind
float32 score                         # calibrated from 0 to 1
uint64 track_id
bool observed                         # false while the track is only predicted: do not grasp it
string runner_up                      # the second-best name, if any
float32 runner_up_score

sensor_msgs/RegionOfInterest box      # of the visible part, in the frame's pixels
sensor_msgs/Image mask                # mono8, of the box's size: 255 on the object

bool has_position                     # without it, position and extent are NaN
geometry_msgs/Point position          # of the center, in meters in header.frame_id
geometry_msgs/Quaternion orientation  # of the box along the object's principal axes
geometry_msgs/Vector3 extent          # that box's side lengths in meters
string tf_frame                       # the object's TF frame; empty when it has none
