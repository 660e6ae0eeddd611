# In Slack: Your Apps > Create New App > From a manifest. See chat.md for the two tokens.
display_information:
  name: Pulse
  description: Monitoring and alerts, with one thread per incident.
features:
  bot_user:
    display_name: pulse
    always_online: false
  app_home:
    home_tab_enabled: false
    messages_tab_enabled: true
    messages_tab_read_only_enabled: false
oauth_config:
  scopes:
    bot:
      - chat:write # alerts and replies
      - channels:history # mentions and replies in a public channel that has invited the bot
      - groups:history # the same in a private channel
      - im:history # direct messages
      - users:read # optional: shows the name of the user who acknowledged
      # If pulse.toml sets the channel by name rather than by id, add these:
      # - channels:read
      # - groups:read
settings:
  socket_mode_enabled: true
  interactivity:
    is_enabled: true
  event_subscriptions:
    bot_events:
      - message.channels
      - message.groups
      - message.im
  org_deploy_enabled: false
  token_rotation_enabled: false
