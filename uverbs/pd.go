package uverbs

import (
	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/ioctl"
)

// PD is a protection domain: the keys of its regions work on its queue pairs,
// and on no others. It is safe for concurrent use.
type PD struct{ object }

// AllocPD makes a protection domain.
func (d *Device) AllocPD() (*PD, error) {
	pd := new(PD)
	pd.object = object{device: d, kind: kindPD, owner: pd}
	if err := pd.create("allocate protection domain", func() error {
		return d.provider.AllocPD(func(in, out []byte) error {
			return pd.created(d.channel.Invoke(abi.IB_USER_VERBS_CMD_ALLOC_PD,
				ioctl.Payload{In: abi.Bytes(&abi.IbUverbsAllocPd{}), Out: abi.Bytes(&pd.handle)}, ioctl.Payload{In: in, Out: out}))
		})
	}); err != nil {
		return nil, err
	}
	return pd, nil
}

// child returns the start of an object that lives in the domain.
func (pd *PD) child(k kind, owner any, others ...*object) object {
	return object{device: pd.device, kind: k, owner: owner, parents: append(others, &pd.object)}
}

// Device returns the device that the domain is on.
func (pd *PD) Device() *Device { return pd.device }

// Close destroys the domain, once everything made from it is closed.
func (pd *PD) Close() error { return pd.close() }
