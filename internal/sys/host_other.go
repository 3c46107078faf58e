//go:build !linux

package sys

import (
	"net/netip"

	"github.com/mdlayher/netlink"
)

func (*hostKernel) Open(string) (File, error)        { return nil, ErrNeedsLinux }
func (*hostKernel) Adopt(int, string) (File, error)  { return nil, ErrNeedsLinux }
func (*hostKernel) Netlink() (*netlink.Conn, error)  { return nil, ErrNeedsLinux }
func (*hostKernel) Route(netip.Addr) (Route, error)  { return Route{}, ErrNeedsLinux }
func (*hostKernel) Interfaces() ([]Interface, error) { return nil, ErrNeedsLinux }
func (*hostKernel) MapAnonymous(int) ([]byte, error) { return nil, ErrNeedsLinux }
func (*hostKernel) Detach([]byte) error              { return ErrNeedsLinux }
func (*hostKernel) Unmap([]byte) error               { return ErrNeedsLinux }
func (*hostKernel) LockLimit() int64                 { return Unlimited }
