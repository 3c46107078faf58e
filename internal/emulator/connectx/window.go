package connectx

// A strict queue pair may change keys only as type 2 windows need. It must
// also name a window's present key, and bind only what its region holds, as
// on rxe. Unlike rxe, it needs no right to bind: the driver never passes that on.

// checkUMRForm insists on the two forms that libmlx5 writes.
func (q *QP) checkUMRForm(u *umr) (problem string) {
	if !q.strict {
		return ""
	}
	listSize, flags, mask, owner := 0, uint8(umrInline|umrCheckQP), uint64(maskFree|maskQP), uint32(AnyQP)
	if !u.context.Free {
		listSize, flags, owner = keyListUnit, umrInline|umrMustBeFree, q.num
		mask |= maskVariant | maskStart | maskLength | uint64(RemoteRights)<<maskRightsShift
	}
	switch {
	case len(u.tail) != listSize:
		return "its size is wrong"
	case u.listSize != listSize || u.listOffset != 0:
		return "its key list is not a whole 64 bytes"
	case u.flags&flags != flags:
		return "it lacks the inline flag or a check"
	case u.mask&mask != mask:
		return "its mask leaves a field as it was"
	case u.context.QP != owner:
		return "it gives the window to the wrong queue pair"
	}
	return ""
}

func (q *QP) obeysWindowRules(u *umr, name uint32) bool {
	switch {
	case !q.strict:
		return true
	case u.frees():
		return q.mayInvalidate(name)
	}
	problem := q.checkBind(u, name)
	if problem != "" {
		q.violate(BadBind, "key %#x: %s", name, problem)
	}
	return problem == ""
}

func (t *keyTable) window(name uint32) *Key {
	if k := t.find(name); k != nil && k.context.Translation == ByKeys {
		return k
	}
	return nil
}

func (q *QP) checkBind(u *umr, name uint32) (problem string) {
	keys, scratch := &q.adapter.keys, &q.adapter.fabric.scratch
	region := access{
		key: be.Uint32(u.tail[dataKey:]), domain: q.context.Domain, qp: q.num, direct: true,
		address: be.Uint64(u.tail[dataAddress:]), length: uint64(be.Uint32(u.tail)), need: regionRights(u.context.Rights),
	}
	switch window := keys.window(name); {
	case window == nil:
		return "no window has this key now"
	case window.context.Domain != q.context.Domain:
		return "the window is of another protection domain"
	case !window.context.Free:
		return "the window is still bound"
	case region.length == 0 || region.length != u.context.Length:
		return "its length is zero, or not that of its key list"
	}
	if scratch.remote, problem = keys.translate(scratch.remote[:0], region); problem != "" {
		return "its region: " + problem
	}
	return ""
}

// mayInvalidate tells whether a key is one that q, or its peer, may end.
func (q *QP) mayInvalidate(name uint32) bool {
	switch window := q.adapter.keys.window(name); {
	case !q.strict:
		return true
	case window == nil:
		q.violate(BadInvalidation, "no window has key %#x now", name)
	case window.context.Free:
		q.violate(DoubleInvalidation, "key %#x", name)
	case window.context.QP != q.num:
		q.violate(BadInvalidation, "key %#x was bound by QP %#x", name, window.context.QP)
	default:
		return true
	}
	return false
}
