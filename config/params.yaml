# An example for `params_file:=`. Omitted parameters keep their defaults.
/**:
  ros__parameters:
    quality: balanced  # under /**, because the encoder and the store must agree on it

/**/encoder:
  ros__parameters:
    image: /camera/color/image_raw
    depth: /camera/aligned_depth_to_color/image_raw

/**/temporal_filter:
  ros__parameters:
    min_score: 0.6
