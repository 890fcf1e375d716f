# Internal: a record of insitu_ros/stage_records.py, in the format of insitu_ros/ros/transport/serialization.py.
uint8[] data
