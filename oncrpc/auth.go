package oncrpc

import (
	"encoding/binary"
	"fmt"
)

// Flavor names a kind of credential or verifier.
type Flavor uint32

// The flavors that this package can build. Others pass through as bytes.
const (
	FlavorNone Flavor = 0
	FlavorSys  Flavor = 1
)

// Limits of RFC 5531, sections 8.2 and A.
const (
	maxAuthBody    = 400
	maxMachineName = 255
	// MaxGroups is the most supplementary groups that AUTH_SYS carries.
	MaxGroups = 16
)

// Auth is a credential or a verifier. The zero value is AUTH_NONE.
type Auth struct {
	Flavor Flavor
	Body   []byte
}

func (a *Auth) size() int { return 2*unit + len(a.Body) + len(Padding(len(a.Body))) }

func (a *Auth) appendTo(dst []byte) []byte {
	dst = binary.BigEndian.AppendUint64(dst, uint64(a.Flavor)<<32|uint64(len(a.Body)))
	if len(a.Body) == 0 {
		return dst
	}
	return append(append(dst, a.Body...), Padding(len(a.Body))...)
}

func (a *Auth) decode(d *Decoder) {
	if len(d.rest) >= 2*unit && binary.BigEndian.Uint64(d.rest) == 0 {
		*a, d.rest = Auth{}, d.rest[2*unit:]
	} else {
		a.decodeAny(d)
	}
}

func (a *Auth) decodeAny(d *Decoder) {
	a.Flavor, a.Body = Flavor(d.Uint32()), d.Opaque()
	if len(a.Body) > maxAuthBody {
		d.fail("a credential or verifier has %d bytes, and %d is the most", len(a.Body), maxAuthBody)
	}
}

// SysCredential is AUTH_SYS: who the caller says it is. Nothing proves it.
type SysCredential struct {
	Stamp    uint32
	Machine  string
	UID, GID uint32
	Groups   []uint32
}

func (c *SysCredential) fits() bool {
	return len(c.Machine) <= maxMachineName && len(c.Groups) <= MaxGroups
}

// Auth encodes c for [Call.Credential]. Encode once and use it for many calls.
func (c *SysCredential) Auth() (Auth, error) {
	if !c.fits() {
		return Auth{}, fmt.Errorf("AUTH_SYS holds a machine name of %d bytes and %d groups, not %d and %d",
			maxMachineName, MaxGroups, len(c.Machine), len(c.Groups))
	}
	var e Encoder
	e.Uint32(c.Stamp)
	e.String(c.Machine)
	e.Uint32(c.UID)
	e.Uint32(c.GID)
	e.Uint32(uint32(len(c.Groups)))
	for _, group := range c.Groups {
		e.Uint32(group)
	}
	return Auth{Flavor: FlavorSys, Body: e.Bytes()}, nil
}

// Sys decodes an AUTH_SYS credential. Its error is the [AuthError] that a
// handler should return.
func (a *Auth) Sys() (SysCredential, error) {
	if a.Flavor != FlavorSys {
		return SysCredential{}, AuthTooWeak
	}
	d := Decoder{rest: a.Body}
	c := SysCredential{Stamp: d.Uint32(), Machine: d.Text(), UID: d.Uint32(), GID: d.Uint32()}
	for range d.Count(unit) {
		c.Groups = append(c.Groups, d.Uint32())
	}
	if d.err != nil || !c.fits() {
		return SysCredential{}, AuthBadCredential
	}
	return c, nil
}
