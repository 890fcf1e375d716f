"""Frame input from videos, photos, webcams and ROS bags, and image and video output. Nothing here needs ROS."""
