package rdmacm

import (
	"context"
	"errors"
	"syscall"

	"github.com/verbena-rdma/verbena/uverbs"
)

// Accept answers a request, after [Conn.CreateQP], and returns once the
// connection is established. After a failure the caller still closes the Conn.
func (c *Conn) Accept(ctx context.Context, params Params) error {
	ctx, cancel := c.config.bound(ctx)
	defer cancel()
	begun := false
	err := c.exchange(ctx, established, func() error {
		switch {
		case c.state != requested:
			return errNotRequest
		case c.qp == nil:
			return errNoQP
		}
		if err := checkPrivateData(params.PrivateData, MaxAcceptData); err != nil {
			return err
		}
		begun = true
		agreed := params.within(c.deviceLimit().min(c.peerLimit))
		if err := c.advance(agreed); err != nil {
			return err
		}
		c.state = accepted
		// The answer must name the vendor of the request, whatever the device here.
		ece := uverbs.ECE{Vendor: c.peerECE.Vendor, Options: c.qp.ECE().Options}
		return withdrawnOr(c.id.accept(c.uid, c.connParam(params.PrivateData, agreed), ece))
	})
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		err = silentPeer(err)
	case errors.Is(err, ErrRefused):
		err = errWithdrawn
	}
	if err != nil && begun {
		c.end(err)
	}
	return c.wrap("accept", err)
}

// Reject refuses a request, and passes up to [MaxRejectData] bytes to the
// peer's [RejectError]. The caller still closes the Conn.
func (c *Conn) Reject(privateData []byte) error {
	return c.wrap("reject", c.step(func() error {
		if c.state != requested {
			return errNotRequest
		}
		if err := checkPrivateData(privateData, MaxRejectData); err != nil {
			return err
		}
		err := withdrawnOr(c.id.reject(privateData))
		c.state = dialling // which leaves teardown nothing to tell the peer
		return errors.Join(err, c.teardown(errWeDisconnected))
	}))
}

// withdrawnOr reads EINVAL as the kernel means it in the midst of a handshake.
func withdrawnOr(err error) error {
	if errors.Is(err, syscall.EINVAL) {
		return errWithdrawn
	}
	return err
}
