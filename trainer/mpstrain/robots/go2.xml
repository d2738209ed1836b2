<!-- The Go2 in simple shapes. Its lengths, masses, limits and losses are those that Unitree publishes. -->
<mujoco model="go2">
  <compiler angle="radian"/>
  <!-- With the usual 1, MuJoCo softens a contact as its friction grows, and at 1.5 the feet sink by 3 cm. -->
  <option impratio="10"/>
  <default>
    <joint axis="0 1 0" damping="0.1" frictionloss="0.2"/>
    <geom type="capsule" density="0" rgba="0.75 0.77 0.8 1"/>
    <default class="thigh"><geom size="0.016" fromto="0 0 -0.04 0 0 -0.213"/></default>
    <default class="calf"><geom size="0.012" fromto="0 0 0 0.02 0 -0.17"/></default>
    <default class="foot"><geom type="sphere" size="0.022" rgba="0.1 0.1 0.1 1"/></default>
  </default>
  <worldbody>
    <body name="base_link" pos="0 0 0.45">
      <freejoint/>
      <inertial mass="6.921" pos="0.0211 0 -0.0054" diaginertia="0.0245 0.0981 0.107"/>
      <geom name="trunk" size="0.057" fromto="-0.17 0 0 0.28 0 0"/>
      <geom name="chin" type="sphere" size="0.047" pos="0.293 0 -0.06"/>
      <body name="FL_hip" pos="0.1934 0.0465 0">
        <inertial mass="0.678" pos="-0.0054 0.0019 0" diaginertia="0.00048 0.00088 0.0006"/>
        <joint name="FL_hip_joint" axis="1 0 0" range="-1.047 1.047"/>
        <geom type="sphere" size="0.046" pos="0 0.06 0"/>
        <body name="FL_thigh" pos="0 0.0955 0">
          <inertial mass="1.152" pos="-0.0037 -0.0223 -0.0327" diaginertia="0.0058 0.0058 0.001"/>
          <joint name="FL_thigh_joint" range="-1.571 3.491"/>
          <geom class="thigh"/>
          <body name="FL_calf" pos="0 0 -0.213">
            <inertial mass="0.241" pos="0.0063 0 -0.1414" diaginertia="0.00147 0.00149 0.00005"/>
            <joint name="FL_calf_joint" range="-2.723 -0.838"/>
            <geom class="calf"/>
            <body name="FL_foot" pos="0 0 -0.213"><geom class="foot"/></body>
          </body>
        </body>
      </body>
      <body name="FR_hip" pos="0.1934 -0.0465 0">
        <inertial mass="0.678" pos="-0.0054 -0.0019 0" diaginertia="0.00048 0.00088 0.0006"/>
        <joint name="FR_hip_joint" axis="1 0 0" range="-1.047 1.047"/>
        <geom type="sphere" size="0.046" pos="0 -0.06 0"/>
        <body name="FR_thigh" pos="0 -0.0955 0">
          <inertial mass="1.152" pos="-0.0037 0.0223 -0.0327" diaginertia="0.0058 0.0058 0.001"/>
          <joint name="FR_thigh_joint" range="-1.571 3.491"/>
          <geom class="thigh"/>
          <body name="FR_calf" pos="0 0 -0.213">
            <inertial mass="0.241" pos="0.0063 0 -0.1414" diaginertia="0.00147 0.00149 0.00005"/>
            <joint name="FR_calf_joint" range="-2.723 -0.838"/>
            <geom class="calf"/>
            <body name="FR_foot" pos="0 0 -0.213"><geom class="foot"/></body>
          </body>
        </body>
      </body>
      <body name="RL_hip" pos="-0.1934 0.0465 0">
        <inertial mass="0.678" pos="0.0054 0.0019 0" diaginertia="0.00048 0.00088 0.0006"/>
        <joint name="RL_hip_joint" axis="1 0 0" range="-1.047 1.047"/>
        <geom type="sphere" size="0.046" pos="0 0.06 0"/>
        <body name="RL_thigh" pos="0 0.0955 0">
          <inertial mass="1.152" pos="-0.0037 -0.0223 -0.0327" diaginertia="0.0058 0.0058 0.001"/>
          <joint name="RL_thigh_joint" range="-0.524 4.538"/>
          <geom class="thigh"/>
          <body name="RL_calf" pos="0 0 -0.213">
            <inertial mass="0.241" pos="0.0063 0 -0.1414" diaginertia="0.00147 0.00149 0.00005"/>
            <joint name="RL_calf_joint" range="-2.723 -0.838"/>
            <geom class="calf"/>
            <body name="RL_foot" pos="0 0 -0.213"><geom class="foot"/></body>
          </body>
        </body>
      </body>
      <body name="RR_hip" pos="-0.1934 -0.0465 0">
        <inertial mass="0.678" pos="0.0054 -0.0019 0" diaginertia="0.00048 0.00088 0.0006"/>
        <joint name="RR_hip_joint" axis="1 0 0" range="-1.047 1.047"/>
        <geom type="sphere" size="0.046" pos="0 -0.06 0"/>
        <body name="RR_thigh" pos="0 -0.0955 0">
          <inertial mass="1.152" pos="-0.0037 0.0223 -0.0327" diaginertia="0.0058 0.0058 0.001"/>
          <joint name="RR_thigh_joint" range="-0.524 4.538"/>
          <geom class="thigh"/>
          <body name="RR_calf" pos="0 0 -0.213">
            <inertial mass="0.241" pos="0.0063 0 -0.1414" diaginertia="0.00147 0.00149 0.00005"/>
            <joint name="RR_calf_joint" range="-2.723 -0.838"/>
            <geom class="calf"/>
            <body name="RR_foot" pos="0 0 -0.213"><geom class="foot"/></body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
