# A command's folder, $DIR, holds its input, its output and why it was killed. Boat gives output back only as text.

# claim TOKEN CWD: only whoever gets `yours` may ever send the command
claim() {
  if [ ! -L "$DIR/claim" ]; then
    (LC_ALL=C; cd -- "$2") || { rm -rf -- "$DIR"; exit 1; }
    ln -sT -- "$1" "$DIR/claim" 2>/dev/null && { echo yours; return; }
  fi
  if [ "$(readlink -- "$DIR/claim")" = "$1" ]; then echo yours; else echo taken; fi
}

marks() { echo "SANDYARD_PROCESS=${DIR##*/}"; }

# What has its output open, or has its mark in the environment, and all that descends from those.
# If $DIR is the folder above several commands', that includes the timers of their timeouts.
family() {
  local -A member parent
  local path line pid more=1
  for path in $(find /proc/[0-9]*/fd -maxdepth 1 \( -lname "$DIR/*.pipe" -o -lname "$DIR/*/timer" \) 2>/dev/null) \
    $(marks | grep -lzxF -f - /proc/[0-9]*/environ 2>/dev/null); do
    path=${path#/proc/}
    member[${path%%/*}]=1
  done
  for pid in $(cat "$DIR/copiers" 2>/dev/null); do unset "member[$pid]"; done
  for path in /proc/[0-9]*/stat; do
    { read -r line <"$path"; } 2>/dev/null || continue
    set -- ${line##*) }
    [ "$1" = Z ] || parent[${line%% *}]=$2
  done
  while [ "$more" ]; do
    more=
    for pid in "${!parent[@]}"; do
      [ "${member[$pid]}" ] || [ ! "${member[${parent[$pid]}]}" ] || member[$pid]=1 more=1
    done
  done
  echo "${!member[@]}"
}

# end_all WHY
end_all() {
  local pids round
  ln -sT -- "$1" "$DIR/why" 2>/dev/null
  for round in {1..100}; do
    pids=$(family)
    [ "$pids" ] || return 0
    kill -STOP $pids 2>/dev/null
    kill -KILL $pids $(family) 2>/dev/null
  done
  echo 'some of its processes cannot be killed' >&2
  false
}

# launch TIMEOUT MAX_OUTPUT CWD ARGUMENTS OF ENV…: becomes the command, so that Boat sees how that ends
launch() {
  local stream
  mkfifo "$DIR/stdout.pipe" "$DIR/stderr.pipe" || exit 126
  echo "$2" >"$DIR/limit"
  # Through pipes, since `> /dev/stderr` would empty a file.
  for stream in stdout stderr; do
    (cat >"$DIR/$stream" <"$DIR/$stream.pipe" 2>/dev/null & echo $! >>"$DIR/copiers")
  done
  [ -z "$1" ] || ({
    timeout "$1" tail --pid=$$ -f /dev/null
    [ $? = 124 ] && kill -0 $$ && end_all timed_out
  } </dev/null >/dev/null 2>&1 3>"$DIR/timer" &)
  exec <"$DIR/stdin" >"$DIR/stdout.pipe" 2>"$DIR/stderr.pipe"
  rm -f -- "$DIR/run" "$DIR/stdin"
  [ ! -L "$DIR/why" ] || kill -KILL $$
  cd -- "$3" || exit 126
  exec env -u OLDPWD -- "SANDYARD_PROCESS=${DIR##*/}" "${@:4}"
}

# collect START KILLED: prints why it was killed, max_output, the two sizes, and the start of each stream
collect() {
  local pid line round why sizes limit
  [ "$2" ] && why=$(readlink -- "$DIR/why") && end_all "$why" 2>/dev/null
  if [ -L "$DIR/sizes" ]; then
    sizes=$(readlink -- "$DIR/sizes")
  else
    # A copier that sleeps has emptied its pipe. It lives on while a child of the command holds that.
    for pid in $(<"$DIR/copiers"); do
      for round in {1..200}; do
        { read -r line <"/proc/$pid/stat"; } 2>/dev/null && [[ ${line##*) } = [RD]* ]] || break
        sleep 0.01
      done
    done
    sizes=$(stat -c %s -- "$DIR/stdout" "$DIR/stderr") || exit
    ln -sT -- "$sizes" "$DIR/sizes" || sizes=$(readlink -- "$DIR/sizes") || exit
  fi
  read -r limit <"$DIR/limit" || exit
  printf '%s\n' "$why" "$limit" "$sizes"
  for line in stdout stderr; do
    [ ! -s "$DIR/$line" ] || head -c "$1" -- "$DIR/$line" | base64 -w0
    echo
  done
}
