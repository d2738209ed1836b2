<!-- A robot with six legs. It needs no floor and no actuators: mpstrain adds them. -->
<mujoco model="beetle">
  <compiler angle="radian"/>
  <default>
    <joint range="-1 1"/>
    <geom type="capsule" size="0.013" rgba="0.8 0.5 0.2 1"/>
  </default>
  <worldbody>
    <light pos="0 0 3" type="directional"/>
    <body name="trunk">
      <freejoint/>
      <geom type="box" size="0.17 0.06 0.025" mass="2"/>
      <body name="left_front_thigh" pos="0.14 0.07 0">
        <joint name="left_front_swing" axis="0 0 -1"/>
        <joint name="left_front_lift" axis="-1 0 0"/>
        <geom fromto="0 0 0 0.035 0.1 0"/>
        <body name="left_front_shin" pos="0.035 0.1 0">
          <joint name="left_front_knee" axis="-1 0 0"/>
          <geom fromto="0 0 0 0 0.03 -0.15"/>
          <site name="left_front_foot" pos="0 0.03 -0.15"/>
        </body>
      </body>
      <body name="left_middle_thigh" pos="0 0.07 0">
        <joint name="left_middle_swing" axis="0 0 -1"/>
        <joint name="left_middle_lift" axis="-1 0 0"/>
        <geom fromto="0 0 0 0 0.1 0"/>
        <body name="left_middle_shin" pos="0 0.1 0">
          <joint name="left_middle_knee" axis="-1 0 0"/>
          <geom fromto="0 0 0 0 0.03 -0.15"/>
          <site name="left_middle_foot" pos="0 0.03 -0.15"/>
        </body>
      </body>
      <body name="left_rear_thigh" pos="-0.14 0.07 0">
        <joint name="left_rear_swing" axis="0 0 -1"/>
        <joint name="left_rear_lift" axis="-1 0 0"/>
        <geom fromto="0 0 0 -0.035 0.1 0"/>
        <body name="left_rear_shin" pos="-0.035 0.1 0">
          <joint name="left_rear_knee" axis="-1 0 0"/>
          <geom fromto="0 0 0 0 0.03 -0.15"/>
          <site name="left_rear_foot" pos="0 0.03 -0.15"/>
        </body>
      </body>
      <body name="right_front_thigh" pos="0.14 -0.07 0">
        <joint name="right_front_swing" axis="0 0 1"/>
        <joint name="right_front_lift" axis="1 0 0"/>
        <geom fromto="0 0 0 0.035 -0.1 0"/>
        <body name="right_front_shin" pos="0.035 -0.1 0">
          <joint name="right_front_knee" axis="1 0 0"/>
          <geom fromto="0 0 0 0 -0.03 -0.15"/>
          <site name="right_front_foot" pos="0 -0.03 -0.15"/>
        </body>
      </body>
      <body name="right_middle_thigh" pos="0 -0.07 0">
        <joint name="right_middle_swing" axis="0 0 1"/>
        <joint name="right_middle_lift" axis="1 0 0"/>
        <geom fromto="0 0 0 0 -0.1 0"/>
        <body name="right_middle_shin" pos="0 -0.1 0">
          <joint name="right_middle_knee" axis="1 0 0"/>
          <geom fromto="0 0 0 0 -0.03 -0.15"/>
          <site name="right_middle_foot" pos="0 -0.03 -0.15"/>
        </body>
      </body>
      <body name="right_rear_thigh" pos="-0.14 -0.07 0">
        <joint name="right_rear_swing" axis="0 0 1"/>
        <joint name="right_rear_lift" axis="1 0 0"/>
        <geom fromto="0 0 0 -0.035 -0.1 0"/>
        <body name="right_rear_shin" pos="-0.035 -0.1 0">
          <joint name="right_rear_knee" axis="1 0 0"/>
          <geom fromto="0 0 0 0 -0.03 -0.15"/>
          <site name="right_rear_foot" pos="0 -0.03 -0.15"/>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
