# Gives `base` what E2B programs expect, and in each boot starts what its sudo needs. The server appends sudo.py.
fifo=/dev/shm/.sandyard-sudo sudo=/usr/local/bin/sudo

add_user() {
  if ! grep -q '^user:' /etc/passwd; then
    id=1000
    while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
    echo "user:x:$id:$id:user:/home/user:$(command -v bash || echo /bin/sh)" >>/etc/passwd
    echo "user:x:$id:" >>/etc/group
    mkdir -p /home/user && chown "$id:$id" /home/user
  fi
  if [ ! -e /home/user/.profile ]; then
    echo 'PATH=$HOME/.local/bin:$PATH' >/home/user/.profile
    chown user:user /home/user/.profile
  fi
}

prepare() {
  python=$(command -v python3)
  if [ "$1" = base ]; then
    add_user
    chown :user / && chmod 1775 / # at E2B, a file call of `user` can make /app
    if [ "$python" ] && [ "$2" ]; then
      mkdir -p "${sudo%/*}" && { echo "#!$python -IS" && cat; } >"$sudo" && chmod 755 "$sudo"
    fi
  fi
  if [ "$2" ] && grep -qs sandyard-sudo "$sudo" && mkfifo -m 620 "$fifo" && chown :user "$fifo"; then
    exec 3<>"$fifo"
    while read -r name <&3; do "$sudo" --for "$name" 3<&- & done </dev/null >/dev/null 2>&1 &
  fi
  exit 0
}

prepare "$2" "$3" <<'END_OF_SUDO'
