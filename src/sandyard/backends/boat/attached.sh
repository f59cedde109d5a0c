# For a machine that Sandyard did not make. $DIR holds the folders of all the sandbox's commands, and its deadline.
# This follows process.sh. $WATCHER is the variable by which the process that waits for the deadline is known.

marks() {
  local path
  for path in "$DIR"/*/; do
    path=${path%/}
    echo "SANDYARD_PROCESS=${path##*/}"
  done
  [ ! "$also" ] || echo "$also"
}

is_watched() { grep -qszxF "$WATCHER" /proc/[0-9]*/environ; }

# live_for SECONDS [exactly]: by the machine's own clock; without `exactly`, never less than before
live_for() {
  local old=0 new
  new=$(($(date +%s) + $1 + 1))
  [ "$2" ] || old=$(<"$DIR/deadline")
  ((new <= old)) || { echo "$new" >"$DIR/deadline.$$" && mv -f "$DIR/deadline.$$" "$DIR/deadline"; }
}

# release [MARK]: ends the commands, and what has that mark
release() {
  local also=$1
  find "$DIR" -maxdepth 2 -name run -delete 2>/dev/null # so that a command on its way cannot start
  end_all cancelled && rm -rf -- "$DIR"
}

watch() {
  local deadline now
  while read -r deadline <"$DIR/deadline" && printf -v now '%(%s)T' -1 && ((now < deadline)); do sleep 1; done
  release
}
