# Pulse, monitoring the Linux host that it runs on. See docs/containers.md.
services:
  pulse:
    build:
      context: .
      target: host-monitor
    restart: unless-stopped
    stop_grace_period: 30s
    env_file: .env
    # Checks reach the host's loopback services, and Pulse's own ports stay on loopback.
    network_mode: host
    # /proc lists the host's processes.
    pid: host
    group_add:
      - "${LOG_GID:-4}" # adm, which may read /var/log and the journal
      - "${DOCKER_GID:?set it in .env to the output of stat -c %g /var/run/docker.sock}"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    tmpfs: [/tmp]
    volumes:
      - data:/data
      - /:/host:ro,rslave
      - /var/log:/var/log:ro
      - /run/log/journal:/run/log/journal:ro
      # journalctl reads the journal of this machine id.
      - type: bind
        source: /etc/machine-id
        target: /etc/machine-id
        read_only: true
      # Access to this socket is equivalent to root on the host, even with read_only.
      - type: bind
        source: /var/run/docker.sock
        target: /var/run/docker.sock
        read_only: true
    logging:
      driver: local # rotates by default

volumes:
  data:
    name: pulse-data
