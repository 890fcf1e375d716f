"""The three ROS 2 nodes and their client. No other package imports ROS."""
