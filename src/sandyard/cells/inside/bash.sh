# Runs bash cells in this shell. Each comes as its variables and its code, both ended by a NUL.
# Descriptors up to 9 are the cells' own, and so is a stray `break` or `continue`.
exec {__cells}<&"$SANDYARD_CELLS" {__events}>&"$SANDYARD_EVENTS" {SANDYARD_CELLS}<&- {SANDYARD_EVENTS}>&-
unset SANDYARD_KERNEL SANDYARD_CELLS SANDYARD_EVENTS
trap : INT
while IFS= read -r -d '' -u "$__cells" __variables && IFS= read -r -d '' -u "$__cells" __code; do
  trap 'return 130 2>/dev/null' INT
  for __status in 0; do eval "$__variables"' source /dev/fd/62' 62<<<"$__code"; done
  __status=$?
  trap : INT
  if ((__status)); then
    printf '{"type":"error","name":"CommandFailed","value":"exit status %d","traceback":""}\n' $__status >&"$__events"
  fi
  echo '{"type":"done"}' >&"$__events"
done
