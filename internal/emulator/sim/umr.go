package sim

// The body of a UMR entry: a control segment, a key context and a key list.
const (
	umrFlags       = 0
	umrListLength  = 4 // in 16-byte units
	umrMask        = 8
	umrControlSize = 48

	umrInline    = 0x80
	umrCheckFree = 0x20
	umrCheckQP   = 0x08

	maskLength = 1 << 0
	maskStart  = 1 << 6
	maskKey    = 1 << 13
	maskQP     = 1 << 14
	maskRights = 1<<19 | 1<<20 | 1<<21
	maskFree   = 1 << 29

	contextFree   = 0
	contextRights = 2
	contextQPKey  = 4
	contextStart  = 16
	contextLength = 24
	contextSize   = 64

	freeFlag    = 0x40
	rightRead   = 0x10
	rightWrite  = 0x20
	rightAtomic = 0x40

	keyListSize = 64
)

// invalidates tells a UMR that frees a window from one that binds it.
func (r *request) invalidates() bool {
	return len(r.rest) > umrControlSize && r.rest[umrControlSize+contextFree]&freeFlag != 0
}

// modifyKey executes a UMR entry.
func (k *Kernel) modifyKey(q *qp, r *request) syndrome {
	if problem := checkUMR(q, r); problem != "" {
		k.violate(MalformedEntry, q.num, "UMR entry %d: %s", q.sq.next, problem)
		return localOperation
	}
	if r.invalidates() {
		if !k.invalidate(q, r.general) {
			return bindFailed
		}
		return succeeded
	}
	if problem := bind(q, r.general, r.rest[umrControlSize:]); problem != "" {
		k.violate(BadBind, q.num, "key %#x: %s", r.general, problem)
		return bindFailed
	}
	return succeeded
}

// checkUMR insists on the two forms that type 2 windows need.
func checkUMR(q *qp, r *request) (problem string) {
	size, flags, mask, owner := umrControlSize+contextSize, byte(umrInline|umrCheckQP), uint64(maskFree|maskQP), uint32(mask24)
	if !r.invalidates() {
		size, flags, owner = size+keyListSize, umrInline|umrCheckFree, q.num
		mask |= maskKey | maskStart | maskLength | maskRights
	}
	switch body := r.rest; {
	case len(body) != size:
		return "its size is wrong"
	case int(be.Uint16(body[umrListLength:]))*segmentSize != size-umrControlSize-contextSize:
		return "its key list is not a whole 64 bytes"
	case body[umrFlags]&flags != flags:
		return "it lacks the inline flag or a check"
	case be.Uint64(body[umrMask:])&mask != mask:
		return "its mask leaves a field as it was"
	case be.Uint32(body[umrControlSize+contextQPKey:])>>8 != owner:
		return "it gives the window to the wrong queue pair"
	}
	return ""
}

func bind(q *qp, key uint32, context []byte) (problem string) {
	list := context[contextSize:]
	length, regionKey, address := uint64(be.Uint32(list)), be.Uint32(list[dataKey:]), be.Uint64(list[dataAddress:])
	var rights access
	for _, right := range [...]struct {
		flag   byte
		access access
	}{{rightRead, mayRead}, {rightWrite, mayWrite}, {rightAtomic, mayUpdate}} {
		if context[contextRights]&right.flag != 0 {
			rights |= right.access
		}
	}
	need := mayBind
	if rights&(mayWrite|mayUpdate) != 0 {
		need |= mayWriteLocally
	}

	window := q.dev.keys.find(key)
	switch {
	case window == nil || !window.window:
		return "no window has this key now"
	case window.pd != q.pd:
		return "the window is of another protection domain"
	case window.bound():
		return "the window is still bound"
	case length == 0 || length != be.Uint64(context[contextLength:]):
		return "its length is zero, or not that of its key list"
	}
	memory, problem := q.dev.keys.local(regionKey, q.pd, address, length, need)
	if memory == nil {
		return "its region: " + problem
	}
	window.key = key&^keyByte | be.Uint32(context[contextQPKey:])&keyByte
	window.memory, window.start, window.rights = memory, be.Uint64(context[contextStart:]), rights
	window.region, window.owner = q.dev.keys.find(regionKey), q
	window.region.windows++
	q.windows++
	return ""
}

// invalidate ends a key on behalf of q, or of its peer.
func (k *Kernel) invalidate(q *qp, key uint32) bool {
	switch window := q.dev.keys.find(key); {
	case window == nil || !window.window:
		k.violate(BadInvalidation, q.num, "no window has key %#x now", key)
	case !window.bound():
		k.violate(DoubleInvalidation, q.num, "key %#x", key)
	case window.owner != q:
		k.violate(BadInvalidation, q.num, "key %#x was bound by QP %#x", key, window.owner.num)
	default:
		window.unbind()
		return true
	}
	return false
}
