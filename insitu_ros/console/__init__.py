"""The browser console. It is a client of the public ROS interfaces, and contains no recognition logic."""
