cmake_minimum_required(VERSION 3.16)
project(insitu_ros)

find_package(ament_cmake REQUIRED)
find_package(ament_cmake_python REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(action_msgs REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(sensor_msgs REQUIRED)
find_package(std_msgs REQUIRED)

file(GLOB interfaces RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS msg/*.msg srv/*.srv action/*.action)
rosidl_generate_interfaces(${PROJECT_NAME} ${interfaces} DEPENDENCIES action_msgs geometry_msgs sensor_msgs std_msgs)

# The interface generator already installs a Python package of this name, so the source modules are added to it.
set(package ${PYTHON_INSTALL_DIR}/${PROJECT_NAME})
install(DIRECTORY insitu_ros/ DESTINATION ${package} PATTERN "*.pyc" EXCLUDE)
install(DIRECTORY models DESTINATION ${package})
install(DIRECTORY launch config DESTINATION share/${PROJECT_NAME} PATTERN "*.pyc" EXCLUDE)
install(FILES requirements.txt DESTINATION share/${PROJECT_NAME})

# The executables use this build's Python interpreter, which is that of the active virtual environment, if any.
foreach(program bringup encoder centroid_store temporal_filter)
  configure_file(cmake/node.in bin/${program} @ONLY)
  install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/${program} DESTINATION lib/${PROJECT_NAME})
endforeach()
configure_file(cmake/insitu.in bin/insitu @ONLY)
install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/insitu DESTINATION lib/${PROJECT_NAME})
install(PROGRAMS ${PROJECT_BINARY_DIR}/bin/insitu DESTINATION bin)

if(BUILD_TESTING)
  find_package(ament_cmake_pytest REQUIRED)
  ament_add_pytest_test(ros test/ros TIMEOUT 1800)
endif()

ament_export_dependencies(rosidl_default_runtime)
ament_package()
