# For builds against the pip wheels of ROS only; give it as CMAKE_PROJECT_INCLUDE.
# The wheels' Python generator targets export include directories that they do not ship, which CMake refuses.
function(drop_missing_includes)
  get_directory_property(targets IMPORTED_TARGETS)
  list(FILTER targets INCLUDE REGEX "__rosidl_generator_py$")
  set_property(TARGET ${targets} PROPERTY INTERFACE_INCLUDE_DIRECTORIES "")
endfunction()

cmake_language(DEFER CALL drop_missing_includes)
