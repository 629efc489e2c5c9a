# Label Studio, PostgreSQL and bfal. The secrets come from .env: see docs/administering.md.
name: bfal

services:
  postgres:
    image: postgres:17.6-bookworm
    restart: unless-stopped
    user: postgres
    environment:
      POSTGRES_DB: label_studio
      POSTGRES_USER: label_studio
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, label_studio]
      interval: 5s
      retries: 12

  label-studio:
    image: heartexlabs/label-studio:1.23.2
    restart: unless-stopped
    command: [label-studio, start, --no-browser]
    environment:
      DJANGO_DB: default
      POSTGRE_HOST: postgres
      POSTGRE_PORT: "5432"
      POSTGRE_NAME: label_studio
      POSTGRE_USER: label_studio
      POSTGRE_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
      LABEL_STUDIO_USERNAME: ${LABEL_STUDIO_USERNAME:?set it in .env}
      LABEL_STUDIO_PASSWORD: ${LABEL_STUDIO_PASSWORD:?set it in .env}
      LABEL_STUDIO_USER_TOKEN: ${LABEL_STUDIO_API_KEY:?set it in .env}
      LABEL_STUDIO_ENABLE_LEGACY_API_TOKEN: "true"
      DISABLE_SIGNUP_WITHOUT_LINK: "true"
      USE_NGINX_FOR_UPLOADS: "false"
      COLLECT_ANALYTICS: "false"
      LATEST_VERSION_CHECK: "false"
      SENTRY_DSN: ""
      FRONTEND_SENTRY_DSN: ""
      # Otherwise each import of predictions recounts the whole project.
      fflag_fix_back_4620_memory_efficient_predictions_import_08012025_short: "true"
      # Otherwise two people who come by a copied address or a sorted tab get the same pairs.
      fflag_fix_back_lsdv_4523_show_overlap_first_order_27022023_short: "true"
      # Y, N and U choose an answer. Bound to Submit as well, they also send it.
      # Written as a bare "y", a key would not submit a lineup or a sheet. docs/pages.md has a
      # keymap with a lineup's digits too, for a server whose other projects do not use them.
      EDITOR_KEYMAP: '{"annotation:submit": {"key": "key+y,key+n,key+u,ctrl+enter", "mac": "key+y,key+n,key+u,command+enter"}}'
      # The address guards stay on. Of the private addresses, they let through bfal's alone.
      USE_DEFAULT_BANNED_SUBNETS: "false"
      USER_ADDITIONAL_BANNED_SUBNETS: "0.0.0.0/8,10.0.0.0/8,100.64.0.0/10,127.0.0.0/8,\
        169.254.0.0/16,172.16.0.0/12,192.0.0.0/24,192.168.0.0/16,198.18.0.0/15,198.51.100.0/25,\
        224.0.0.0/3,::/3,4000::/2,8000::/1,2001::/23,2002::/16"
    ports:
      - ${LISTEN_ON:-127.0.0.1}:8080:8080
    volumes:
      - label-studio:/label-studio/data
    networks: [database, web]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/health/')"]
      interval: 10s
      start_period: 300s

  bfal:
    build: .
    restart: unless-stopped
    init: true
    environment:
      LABEL_STUDIO_URL: http://label-studio:8080
      LABEL_STUDIO_API_KEY: ${LABEL_STUDIO_API_KEY:?set it in .env}
      BFAL_API_TOKEN: ${BFAL_API_TOKEN:?set it in .env}
      BFAL_PUBLIC_URL: http://bfal.internal:9090
    ports:
      - ${LISTEN_ON:-127.0.0.1}:9090:9090
    volumes:
      - bfal:/data
    networks:
      web:
        # Label Studio refuses a webhook to a host name without a dot.
        aliases: [bfal.internal]
        ipv4_address: 198.51.100.130
    depends_on:
      label-studio: {condition: service_healthy}

networks:
  database:
    internal: true
  web:
    # A range that no real network uses. All but bfal get addresses from its banned lower half.
    ipam:
      config:
        - {subnet: 198.51.100.0/24, ip_range: 198.51.100.0/25, gateway: 198.51.100.1}

volumes:
  postgres:
  label-studio:
  bfal:
