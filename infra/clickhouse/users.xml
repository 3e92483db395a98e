<clickhouse>
  <profiles>
    <!-- The server sets limits on each client's query, which readonly=1 would forbid. -->
    <statelog_reader><readonly>2</readonly></statelog_reader>
    <statelog_grafana>
      <readonly>1</readonly>
      <constraints><max_execution_time><changeable_in_readonly/></max_execution_time></constraints>
    </statelog_grafana>
  </profiles>
  <users>
    <writer>
      <password from_env="WRITER_PASSWORD"/>
      <profile>default</profile>
      <networks><ip>::/0</ip></networks>
      <grants>
        <query>GRANT ALL ON statelog.*</query>
        <query>GRANT TABLE ENGINE ON *</query>
        <!-- An erasure waits for the old parts to go, and clears the logs that quote its queries. -->
        <query>GRANT SELECT, ALTER DELETE ON system.*</query>
        <query>GRANT SYSTEM FLUSH LOGS ON *.*</query>
      </grants>
    </writer>
    <reader>
      <password from_env="READER_PASSWORD"/>
      <profile>statelog_reader</profile>
      <networks><ip>::/0</ip></networks>
      <grants>
        <query>GRANT SELECT ON statelog.*</query>
        <query>REVOKE SELECT ON statelog.grant_log</query>
        <query>REVOKE SELECT ON statelog.vouching_keys</query>
      </grants>
    </reader>
    <grafana>
      <password from_env="READER_PASSWORD"/>
      <profile>statelog_grafana</profile>
      <networks><ip>::/0</ip></networks>
      <!-- Whoever can open a dashboard can send any query as this user. -->
      <grants>
        <query>GRANT SELECT ON statelog.*</query>
        <query>REVOKE SELECT ON statelog.grant_log</query>
        <query>REVOKE SELECT ON statelog.vouching_keys</query>
        <query>REVOKE SELECT ON statelog.access_log</query>
      </grants>
    </grafana>
  </users>
</clickhouse>
