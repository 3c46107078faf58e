package interop

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/uverbs"
)

// rdmaRow is one object as `rdma -j` shows it.
type rdmaRow map[string]any

// rdmaTool compares our listings of one device with those of iproute2's rdma.
type rdmaTool struct {
	*testing.T
	conn   *rdmanl.Conn
	device rdmanl.Device
}

func (r rdmaTool) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func newRdmaTool(t *testing.T, d *rdmatest.Device) rdmaTool {
	r := rdmaTool{T: t}
	var err error
	r.conn, err = rdmanl.Dial()
	r.check(err)
	t.Cleanup(func() { r.check(r.conn.Close()) })
	r.device, err = r.conn.Device(d.Name)
	r.check(err)
	return r
}

func (r rdmaTool) run(command string) string {
	r.Helper()
	output, err := exec.CommandContext(r.Context(), "rdma", strings.Fields(command)...).Output()
	r.check(err)
	return string(output)
}

// agree wants the tool to list the same objects, and to show no value that we
// lack. It leaves out a value that the kernel did not send, where we have zero.
func (r rdmaTool) agree(command string, ours ...rdmaRow) {
	r.Helper()
	var theirs []rdmaRow
	in := json.NewDecoder(strings.NewReader(r.run("-j -d " + command)))
	in.UseNumber()
	r.check(in.Decode(&theirs))
	if len(ours) != len(theirs) || len(ours) == 0 {
		r.Fatalf("rdma %s lists %d objects, and we %d", command, len(theirs), len(ours))
	}
	// The tool groups queue pairs by port.
	number := func(row rdmaRow) int {
		n, _ := strconv.Atoi(fmt.Sprint(row["lqpn"]))
		return n
	}
	for _, rows := range [][]rdmaRow{ours, theirs} {
		slices.SortStableFunc(rows, func(a, b rdmaRow) int { return number(a) - number(b) })
	}
	for i, row := range theirs {
		ours[i]["ifindex"], ours[i]["ifname"] = r.device.Index, r.device.Name
		for key, value := range row {
			// The tool's names for capability bits are its own, and those for poll
			// contexts are in another order than the kernel's. Where an SRQ's command
			// belongs, Debian 12's prints the first of its queue pairs.
			ignored := key == "caps" || key == "poll-ctx" || key == "comm" && row["srqn"] != nil
			if !ignored && fmt.Sprint(ours[i][key]) != fmt.Sprint(value) {
				r.Fatalf("rdma %s differs in %s:\ntheirs %v\nours   %v", command, key, row, ours[i])
			}
		}
	}
}

func agreeOn[T any](r rdmaTool, command string, list func(uint32) ([]T, error), row func(T) rdmaRow) {
	r.Helper()
	objects, err := list(r.device.Index)
	r.check(err)
	var rows []rdmaRow
	for _, object := range objects {
		rows = append(rows, row(object))
	}
	r.agree(command, rows...)
}

func (r rdmaTool) owned(owner rdmanl.Owner, row rdmaRow) rdmaRow {
	row["pid"], row["comm"] = owner.PID, owner.Module
	if owner.Module == "" {
		comm, err := os.ReadFile("/proc/" + strconv.Itoa(owner.PID) + "/comm")
		r.check(err)
		row["comm"] = strings.TrimSpace(string(comm))
	}
	return row
}

func countsRow(counts map[string]uint64, more rdmaRow) rdmaRow {
	row := maps.Clone(more)
	for name, count := range counts {
		row[name] = count
	}
	return row
}

// populate makes objects of every kind, with more queue pairs than one netlink
// message holds, and moves some data between two.
func (r rdmaTool) populate(d *rdmatest.Device) {
	device, err := uverbs.Open(d.Name)
	r.check(err)
	r.Cleanup(func() { r.check(device.Close()) })
	pd, err := device.AllocPD()
	r.check(err)
	cq, err := device.CreateCQ(uverbs.CQConfig{Depth: 2000})
	r.check(err)
	srq, err := pd.CreateSRQ(uverbs.SRQConfig{})
	r.check(err)
	mr, err := pd.Register(make([]byte, 12345), uverbs.LocalWrite|uverbs.RemoteWrite)
	r.check(err)
	qps := make([]*uverbs.QP, 400)
	for i := range qps {
		config := uverbs.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: 1}
		if i >= 2 && i <= 6 && i != 5 {
			config.SRQ, config.RecvDepth = srq, 0
		}
		qps[i], err = pd.CreateQP(config)
		r.check(err)
	}
	var ends [2]uverbs.Endpoint
	for i := range ends {
		ends[i], err = qps[i].Init(&uverbs.InitConfig{Peer: d.Addr, Access: uverbs.RemoteWrite})
		r.check(err)
	}
	r.check(qps[0].Connect(ends[1]))
	r.check(qps[1].Connect(ends[0]))
	write := uverbs.SendWR{
		Op: uverbs.OpWrite, Flags: uverbs.Signaled, SGEs: []uverbs.SGE{mr.SGE(mr.Bytes()[8:16])}, RemoteAddr: mr.Addr(), RKey: mr.RKey(),
	}
	_, err = qps[0].PostSend([]uverbs.SendWR{write})
	r.check(err)
	var done [1]uverbs.Completion
	_, err = cq.Wait(r.Context(), done[:])
	r.check(err)
	r.check(done[0].Err())
}

func TestRdmanlAgreesOnDevices(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, _ *rdmatest.Device) {
		r := newRdmaTool(t, rdmatest.Guest(t))
		guid := func(g uint64) string {
			return fmt.Sprintf("%04x:%04x:%04x:%04x", g>>48, uint16(g>>32), uint16(g>>16), uint16(g))
		}
		r.agree("dev", rdmaRow{
			"node_type": r.device.NodeType, "node_guid": guid(r.device.NodeGUID), "sys_image_guid": guid(r.device.SystemImageGUID),
			"adaptive-moderation": r.device.AdaptiveModeration, "fw": r.device.Firmware, "protocol": r.device.Protocol,
		})
		agreeOn(r, "link", r.conn.Ports, func(p rdmanl.Port) rdmaRow {
			return rdmaRow{"port": p.Index, "state": p.State, "physical_state": p.PhysicalState, "netdev": p.Netdev, "netdev_index": p.NetdevIndex}
		})
		// Debian 12's tool prints these as text, even under -j.
		system, err := r.conn.System()
		r.check(err)
		theirs := r.run("system")
		if system.SharedNamespaces != strings.Contains(theirs, "netns shared") || system.CopyOnFork != strings.Contains(theirs, "copy-on-fork on") {
			t.Errorf("theirs %q, ours %+v", theirs, system)
		}
	})
}

func TestRdmanlAgreesOnResourcesAndCounters(t *testing.T) {
	rdmatest.RunReal(t, func(t *testing.T, d *rdmatest.Device) {
		rdmatest.Guest(t)
		r := newRdmaTool(t, d)
		r.populate(d)
		summary, err := r.conn.Resources(r.device.Index)
		r.check(err)
		r.agree("resource", countsRow(summary, rdmaRow{}))
		counters, err := r.conn.Counters(r.device.Index, 1)
		// mlx5 counts requests and errors, and rxe packets too.
		if r.check(err); len(counters) == 0 || !guest.HasCard() && counters["sent_pkts"] == 0 {
			t.Errorf("no packet was counted: %v", counters)
		}
		r.agree("statistic", countsRow(counters, rdmaRow{"port": 1}))
		if sets, err := r.conn.QPCounters(r.device.Index); err != nil || len(sets) > 0 {
			t.Errorf("counter sets: %v, error %v", sets, err)
		}

		hex := func(key uint32) string { return fmt.Sprintf("%x", key) }
		agreeOn(r, "resource show ctx", r.conn.Contexts, func(c rdmanl.Context) rdmaRow { return r.owned(c.Owner, rdmaRow{"ctxn": c.ID}) })
		agreeOn(r, "resource show pd", r.conn.PDs, func(p rdmanl.PD) rdmaRow {
			return r.owned(p.Owner, rdmaRow{
				"pdn": p.ID, "ctxn": p.Context, "users": p.Users, "local_dma_lkey": hex(p.LocalDMAKey), "unsafe_global_rkey": hex(p.UnsafeGlobalRKey),
			})
		})
		agreeOn(r, "resource show mr", r.conn.MRs, func(m rdmanl.MR) rdmaRow {
			return r.owned(m.Owner, rdmaRow{"mrn": m.ID, "pdn": m.PD, "lkey": hex(m.LKey), "rkey": hex(m.RKey), "mrlen": m.Length})
		})
		agreeOn(r, "resource show cq", r.conn.CQs, func(c rdmanl.CQ) rdmaRow {
			// This is what the kernel's mad.c asks for.
			if c.Module == "ib_core" && c.PollContext.String() != "UNBOUND_WORKQUEUE" {
				t.Errorf("ib_core polls in %v", c.PollContext)
			}
			return r.owned(c.Owner, rdmaRow{
				"cqn": c.ID, "ctxn": c.Context, "cqe": c.Depth, "users": c.Users, "adaptive-moderation": c.AdaptiveModeration,
			})
		})
		agreeOn(r, "resource show qp", r.conn.QPs, func(q rdmanl.QP) rdmaRow {
			return r.owned(q.Owner, rdmaRow{
				"lqpn": q.Num, "rqpn": q.RemoteNum, "pdn": q.PD, "port": q.Port, "type": q.Type, "state": q.State,
				"path-mig-state": q.Migration, "sq-psn": q.SendPSN, "rq-psn": q.RecvPSN,
			})
		})
		agreeOn(r, "resource show srq", r.conn.SRQs, func(s rdmanl.SRQ) rdmaRow {
			var ranges []string
			for _, qps := range s.QPs {
				ranges = append(ranges, strings.TrimSuffix(fmt.Sprintf("%d-%d", qps.First, qps.Last), fmt.Sprint("-", qps.First)))
			}
			return r.owned(s.Owner, rdmaRow{"srqn": s.ID, "pdn": s.PD, "cqn": s.CQ, "type": s.Type, "lqpn": ranges})
		})
		// These are nfsd's listeners.
		address := func(a netip.AddrPort) string { return fmt.Sprint(a.Addr(), ":", a.Port()) }
		agreeOn(r, "resource show cm_id", r.conn.CMIDs, func(c rdmanl.CMID) rdmaRow {
			return r.owned(c.Owner, rdmaRow{
				"cm-idn": c.ID, "port": c.Port, "lqpn": c.QPNum, "qp-type": c.QPType, "state": c.State,
				"ps": map[uint32]string{0x106: "TCP"}[c.PortSpace], "src-addr": address(c.Local), "dst-addr": address(c.Remote),
			})
		})
	})
}
