# Slack's Web API.
# Figures come from public documents, and were not measured against the live API.
docs: { url: "https://docs.slack.dev/apis/web-api/rate-limits", reviewed: 2026-12-25 }
base_url: https://slack.com
send_credential: { value: { header: Authorization, scheme: Bearer } }
# An app's tokens in one workspace share one budget: list them together under `accounts`.
account: { header: Authorization, query: token, form: token }
values:
  method: { path: method, show: true }
  channel: { query: channel, json: channel, form: channel }
# A failure comes as a 200, and a GET may change things (both unconfirmed).
cache: false
routes:
  method: { match: "/api/{method}", idempotent: false }
  list: { match: "/api/conversations.list", idempotent: true }
  history: { match: "/api/conversations.history", idempotent: true }
  replies: { match: "/api/conversations.replies", idempotent: true }
  post: { match: "/api/chat.postMessage", idempotent: false }
request_id_header: X-Slack-Req-Id
limits:
  list: { rate: 20, per: 1m, routes: [list] }
  # The amounts of these two are under `extras`.
  history: { per: 1m, by: [account, route], routes: [history, replies] }
  post: { per: 1s, by: [account, channel], routes: [post] }
throttle:
  # That method alone.
  pause: [account, route, method]
  rules:
    - { name: webhook, status: 429, routes: [webhook], pause: [route, webhook] }
refusals:
  - json: { ok: false }
# These give way to what your policy has in their place.
extras:
  hosts: [hooks.slack.com]
  routes:
    webhook: { match: ["POST /services/*/*/{webhook}", "POST /triggers/*/*/{webhook}", "POST /workflows/*/*/*/{webhook}"] }
  values:
    # The longest pattern wins. A method that is in no tier has no limit here.
    tier:
      path: method
      show: true
      aliases:
        tier1:
          [admin.apps.uninstall, admin.conversations.restrictAccess.removeGroup, admin.teams.create,
           admin.usergroups.addChannels, admin.users.unsupportedVersions.export, apps.connections.open,
           apps.manifest.create, apps.manifest.delete, apps.manifest.update, apps.uninstall,
           conversations.acceptSharedInvite, conversations.approveSharedInvite, conversations.declineSharedInvite,
           conversations.listConnectInvites, rtm.*, team.externalTeams.disconnect, tooling.tokens.rotate]
        tier2:
          [admin.*, apps.permissions.*, auth.teams.list, bookmarks.*, calls.*, canvases.create, chat.startStream,
           chat.stopStream, conversations.archive, conversations.canvases.create, conversations.close,
           conversations.create, conversations.externalInvitePermissions.set, conversations.inviteShared,
           conversations.rename, conversations.requestSharedInvite.*, conversations.setPurpose,
           conversations.setTopic, conversations.unarchive, dnd.*, emoji.list, files.comments.delete, files.remote.*,
           files.upload, migration.exchange, pins.*, reactions.list, reactions.remove, reminders.*, search.*,
           slackLists.*, stars.*, team.*, usergroups.*, users.conversations, users.deletePhoto,
           users.discoverableContacts.lookup, users.list, users.set*, workflows.*]
        tier3:
          [admin.apps.activities.list, admin.apps.config.set, admin.functions.permissions.*,
           admin.roles.listAssignments, admin.teams.admins.list, admin.teams.list, admin.teams.owners.list,
           admin.teams.settings.info, admin.teams.settings.setName, admin.users.list, apps.manifest.export,
           apps.manifest.validate, assistant.threads.setSuggestedPrompts, assistant.threads.setTitle, auth.revoke,
           bookmarks.list, bots.info, canvases.*, chat.delete*, chat.meMessage, chat.schedule*, chat.unfurl,
           chat.update, conversations.info, conversations.invite, conversations.join, conversations.kick,
           conversations.leave, conversations.mark, conversations.open, dnd.info, files.delete, files.list,
           files.revokePublicURL, files.sharedPublicURL, functions.*, oauth.v2.exchange, openid.connect.userInfo,
           reactions.add, reactions.get, slackLists.access.*, slackLists.items.create, slackLists.items.update,
           stars.list, team.billing.info, team.info, team.preferences.list, team.profile.get, users.getPresence,
           users.identity, users.lookupByEmail, users.profile.set]
        tier4:
          [admin.auth.policy.*, admin.users.getExpiration, admin.users.session.*Settings, api.test,
           apps.event.authorizations.list, chat.appendStream, chat.postEphemeral, conversations.members, dialog.open,
           files.completeUploadExternal, files.getUploadURLExternal, files.info, oauth.v2.access,
           openid.connect.token, slackLists.download.get, users.info, users.profile.get, views.*]
  # Each method has a budget of its own. These are the least that Slack allows.
  limits:
    tier1: { rate: 1, per: 1m, by: [account, method], only: { tier: tier1 } }
    tier2: { rate: 20, per: 1m, by: [account, method], only: { tier: tier2 } }
    tier3: { rate: 50, per: 1m, by: [account, method], only: { tier: tier3 } }
    tier4: { rate: 100, per: 1m, by: [account, method], only: { tier: tier4 } }
    # A newer app that is sold outside the Marketplace has 1.
    history: { rate: 50 }
    post: { rate: 1 }
    webhook: { rate: 1, per: 1s, by: [webhook], routes: [webhook] }
