package sim

import (
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// users counts the objects that depend on another.
type users int

func (u *users) busy() bool { return *u > 0 }

// pd is a protection domain.
type pd struct {
	users
	num uint32
}

func (*pd) free(*context) {}

func allocPD(c *command, _ *abi.IbUverbsAllocPd, response *abi.IbUverbsAllocPdResp) error {
	if uintptr(len(c.out(abi.UVERBS_ATTR_UHW_OUT))) < sizeOf[abi.Mlx5IbAllocPdResp]() {
		return syscall.EFAULT
	}
	c.ctx.dev.lastDomain++
	domain := &pd{num: c.ctx.dev.lastDomain}
	response.PdHandle = c.ctx.add(abi.UVERBS_OBJECT_PD, domain)
	put(c, abi.UVERBS_ATTR_UHW_OUT, abi.Mlx5IbAllocPdResp{Pdn: domain.num})
	return nil
}

// access is a set of the kernel's access flags.
type access uint32

const (
	mayWriteLocally access = abi.IB_UVERBS_ACCESS_LOCAL_WRITE
	mayWrite        access = abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	mayRead         access = abi.IB_UVERBS_ACCESS_REMOTE_READ
	mayUpdate       access = abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC
	mayBind         access = abi.IB_UVERBS_ACCESS_MW_BIND
	relaxed         access = abi.IB_UVERBS_ACCESS_RELAXED_ORDERING

	remoteRights = mayWrite | mayRead | mayUpdate
	// writing is what makes Linux pin for writing.
	writing = mayWriteLocally | mayWrite | mayUpdate | mayBind

	absentAccess = abi.IB_UVERBS_ACCESS_ON_DEMAND | abi.IB_UVERBS_ACCESS_FLUSH_GLOBAL | abi.IB_UVERBS_ACCESS_FLUSH_PERSISTENT
	knownAccess  = writing | mayRead | absentAccess | abi.IB_UVERBS_ACCESS_ZERO_BASED | abi.IB_UVERBS_ACCESS_HUGETLB |
		abi.IB_UVERBS_ACCESS_OPTIONAL_RANGE
)

// rights is what the driver tells the adapter, which never hears of mayBind.
func (a access) rights() connectx.Rights {
	return connectx.LocalWrite.When(a&mayWriteLocally != 0) | connectx.RemoteRead.When(a&mayRead != 0) |
		connectx.RemoteWrite.When(a&mayWrite != 0) | connectx.RemoteAtomic.When(a&mayUpdate != 0)
}

func accessOf(rights connectx.Rights) (all access) {
	for _, one := range [...]access{mayRead, mayWrite, mayUpdate} {
		if rights&one.rights() != 0 {
			all |= one
		}
	}
	return all
}

// createKey gives each new key the next low byte, as the driver does.
func (d *device) createKey(context connectx.KeyContext, listSize int) (*connectx.Key, error) {
	d.lastVariant++
	context.Variant = d.lastVariant
	key, err := d.adapter.CreateKey(context, listSize, nil)
	return key, errnoOf(err)
}

// region is registered memory.
type region struct {
	key *connectx.Key
	pd  *pd
	pin pinned
}

func (*region) busy() bool { return false }

// free keeps the key for the next registration, which then has the same name.
func (r *region) free(ctx *context) {
	r.key.Revoke()
	ctx.dev.cachedKeys = append(ctx.dev.cachedKeys, r.key)
	ctx.kernel.unpin(&r.pin)
	r.pd.users--
}

func (d *device) regionKey(context connectx.KeyContext) (*connectx.Key, error) {
	last := len(d.cachedKeys) - 1
	if last < 0 {
		return d.createKey(context, 0)
	}
	key := d.cachedKeys[last]
	d.cachedKeys = d.cachedKeys[:last]
	key.Renew(context)
	return key, nil
}

func registerRegion(c *command, request *abi.IbUverbsRegMr, response *abi.IbUverbsRegMrResp) error {
	k, flags := c.ctx.kernel, access(request.AccessFlags)
	switch {
	case (request.Start^request.HcaVa)%uint64(k.config.PageSize) != 0 || flags&^knownAccess != 0,
		flags&(mayWrite|mayUpdate) != 0 && flags&mayWriteLocally == 0:
		return syscall.EINVAL
	case flags&absentAccess != 0:
		return syscall.EOPNOTSUPP
	}
	domain, err := lookUp[*pd](c.ctx, abi.UVERBS_OBJECT_PD, request.PdHandle)
	if err != nil {
		return err
	}
	r := &region{pd: domain}
	if r.pin, err = k.pin(request.Start, request.Length, flags&writing != 0); err != nil {
		return err
	}
	if r.key, err = c.ctx.dev.regionKey(connectx.KeyContext{
		Domain: domain.num, QP: connectx.AnyQP, Rights: connectx.LocalRead | flags.rights(),
		Start: request.HcaVa, Base: request.Start, Length: request.Length,
		RelaxedWrites: flags&relaxed != 0, RelaxedReads: flags&relaxed != 0,
	}); err != nil {
		k.unpin(&r.pin)
		return err
	}
	domain.users++
	response.MrHandle, response.Lkey, response.Rkey = c.ctx.add(abi.UVERBS_OBJECT_MR, r), r.key.Name(), r.key.Name()
	return nil
}

// window is a memory window.
type window struct {
	key *connectx.Key
	pd  *pd
}

func (*window) busy() bool { return false }

func (w *window) free(*context) {
	w.key.Destroy()
	w.pd.users--
}

func allocWindow(c *command, request *abi.IbUverbsAllocMw, response *abi.IbUverbsAllocMwResp) error {
	const type2, listSize = 2, 64
	domain, err := lookUp[*pd](c.ctx, abi.UVERBS_OBJECT_PD, request.PdHandle)
	switch {
	case err != nil:
		return err
	case request.MwType == 0 || request.MwType > type2:
		return syscall.EINVAL
	case c.ctx.dev.NoWindows || !allZero(c.in(abi.UVERBS_ATTR_UHW_IN)):
		return syscall.EOPNOTSUPP
	}
	key, err := c.ctx.dev.createKey(connectx.KeyContext{
		Free: true, Domain: domain.num, QP: connectx.AnyQP, Rights: connectx.LocalRead,
		Translation: connectx.ByKeys, Modifiable: true, Revocable: request.MwType == type2,
	}, listSize)
	if err != nil {
		return err
	}
	domain.users++
	response.MwHandle, response.Rkey = c.ctx.add(abi.UVERBS_OBJECT_MW, &window{key, domain}), key.Name()
	return nil
}
