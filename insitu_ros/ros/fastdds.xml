<?xml version="1.0" encoding="UTF-8"?>
<!-- A Fast DDS profile whose buffers hold whole frames, for the nodes or for a camera driver. See transport/fastdds.py. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_buffer_udp</transport_id>
      <type>UDPv4</type>
      <!-- Linux limits this to net.core.rmem_max. -->
      <receiveBufferSize>16777216</receiveBufferSize>
      <!-- The value that ROS sets, so that discovery on localhost reaches as many processes. -->
      <maxInitialPeersRange>32</maxInitialPeersRange>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>large_segment_shm</transport_id>
      <type>SHM</type>
      <segment_size>8388608</segment_size>
    </transport_descriptor>
  </transport_descriptors>

  <participant profile_name="insitu_ros" is_default_profile="true">
    <rtps>
      <!-- Receive only by UDP: the receiver sizes its socket buffer, whereas the sender sizes shared memory. -->
      <defaultUnicastLocatorList>
        <locator><udpv4/></locator>
      </defaultUnicastLocatorList>
      <userTransports>
        <transport_id>large_buffer_udp</transport_id>
        <transport_id>large_segment_shm</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
