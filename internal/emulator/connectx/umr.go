package connectx

import "github.com/verbena-rdma/verbena/internal/emulator/ifc"

// The body of a UMR entry: a control segment, a key context, and a list or the
// data segment that names one.
const (
	umrFlags       = 0
	umrListLength  = 4 // in 16-byte units, as is the offset
	umrOffsetLow   = 6
	umrMask        = 8
	umrOffsetHigh  = 16
	umrControlSize = 48
	umrHeaderSize  = umrControlSize + 64

	umrCheckQP    = 0x08
	umrHasOffset  = 0x10
	umrMustBeFree = 0x20
	umrMustBeUsed = 0x40
	umrInline     = 0x80

	maskLength    = 1 << 0
	maskPageSize  = 1 << 1
	maskStart     = 1 << 6
	maskDomain    = 1 << 7
	maskRevocable = 1 << 8
	maskVariant   = 1 << 13
	maskQP        = 1 << 14
	maskFree      = 1 << 29
	// The mask has the bits of Rights from here on.
	maskRightsShift = 17
)

// umr is a request to change a key: a bind, an invalidation, or one of the
// kernel's registrations.
type umr struct {
	flags                uint8
	mask                 uint64
	listOffset, listSize int
	context              KeyContext
	tail                 []byte
}

func parseUMR(body []byte) (u umr, ok bool) {
	if len(body) < umrHeaderSize {
		return u, false
	}
	u = umr{
		flags: body[umrFlags], mask: be.Uint64(body[umrMask:]), listSize: int(be.Uint16(body[umrListLength:])) * segmentSize,
		context: ParseKeyContext(ifc.Mkc(body[umrControlSize:])), tail: body[umrHeaderSize:],
	}
	if u.flags&umrHasOffset != 0 {
		u.listOffset = (int(be.Uint32(body[umrOffsetHigh:]))<<16 | int(be.Uint16(body[umrOffsetLow:]))) * segmentSize
	}
	return u, true
}

func (u *umr) frees() bool { return u.mask&maskFree != 0 && u.context.Free }

// invalidates tells the body of a UMR that ends a key from one that starts it.
func invalidates(body []byte) bool {
	u, ok := parseUMR(body)
	return ok && u.frees()
}

// modifyKey executes a UMR entry.
func (q *QP) modifyKey(r *request) syndrome {
	u, ok := parseUMR(r.rest)
	problem := "its size is wrong"
	if ok {
		problem = q.checkUMRForm(&u)
	}
	if problem != "" {
		q.violate(MalformedEntry, "UMR entry %d: %s", q.sq.next, problem)
		return localOperation
	}
	k := q.adapter.keys.at(r.general >> 8)
	if !q.obeysWindowRules(&u, r.general) || k == nil || !q.mayModify(k, &u) {
		return bindFailed
	}
	if result := q.loadList(k, &u, r); result != succeeded {
		return result
	}
	if k.apply(&u); q.strict && !u.frees() {
		k.bindIn(q.adapter.keys.find(be.Uint32(k.list[dataKey:])), q)
	}
	return succeeded
}

// mayModify is what a card checks of a UMR.
func (q *QP) mayModify(k *Key, u *umr) bool {
	c := &k.context
	return c.Modifiable && (c.Domain == q.context.Domain || q.transport == Registration) &&
		(u.flags&umrMustBeFree == 0 || c.Free) && (u.flags&umrMustBeUsed == 0 || !c.Free) &&
		(u.flags&umrCheckQP == 0 || c.QP == q.num) && (u.listSize == 0 || u.listOffset+u.listSize <= len(k.list))
}

func (q *QP) loadList(k *Key, u *umr, r *request) syndrome {
	if u.listSize == 0 {
		return succeeded
	}
	r.local = append(r.local[:0], u.tail)
	if u.flags&umrInline == 0 {
		if result := q.gather(r, u.tail); result != succeeded {
			return result
		}
	}
	copyPieces([][]byte{k.list[u.listOffset:][:u.listSize]}, r.local)
	return succeeded
}

// apply takes the fields that the request's mask names.
func (k *Key) apply(u *umr) {
	to, from := &k.context, &u.context
	takeIf(u.mask&maskDomain, &to.Domain, from.Domain)
	if u.frees() {
		// The key keeps its name, by which a strict queue pair must bind it next.
		k.Revoke()
		return
	}
	takeIf(u.mask&maskLength, &to.Length, from.Length)
	takeIf(u.mask&maskLength, &to.Unbounded, from.Unbounded)
	takeIf(u.mask&maskPageSize, &to.PageShift, from.PageShift)
	takeIf(u.mask&maskStart, &to.Start, from.Start)
	takeIf(u.mask&maskRevocable, &to.Revocable, from.Revocable)
	takeIf(u.mask&maskVariant, &to.Variant, from.Variant)
	takeIf(u.mask&maskQP, &to.QP, from.QP)
	takeIf(u.mask&maskFree, &to.Free, from.Free)
	changed := Rights(u.mask>>maskRightsShift) & (LocalRead | LocalWrite | RemoteRights)
	to.Rights = to.Rights&^changed | from.Rights&changed
}

func takeIf[Mask ~uint32 | ~uint64, T any](set Mask, to *T, value T) {
	if set != 0 {
		*to = value
	}
}

// revokeForPeer ends the key that a Send With Invalidate names.
func (q *QP) revokeForPeer(name uint32) bool {
	k := q.adapter.keys.find(name)
	if !q.mayInvalidate(name) || k == nil {
		return false
	}
	c := &k.context
	allowed := c.Revocable && !c.Free && c.Domain == q.context.Domain && (c.QP == AnyQP || c.QP == q.num)
	if allowed {
		k.Revoke()
	}
	return allowed
}
