use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

/// A loopback port that stays ours while its server restarts.
#[derive(Debug)]
pub(crate) struct Port {
    pub number: u16,
    /// The UDP port of the same number is the lock among test processes, and dies with its owner.
    _claim: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        // Below the range from which the system gives ports to outgoing connections.
        std::iter::repeat_with(|| rand::random_range(12_000..32_000))
            .take(1000)
            .find_map(Self::claim)
            .expect("no free port on loopback")
    }

    fn claim(number: u16) -> Option<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let claim = UdpSocket::bind(address).ok()?;
        // Not a listener: a child forked at this moment would keep it open for a while.
        let probe = tokio::net::TcpSocket::new_v4().ok()?;
        probe.set_reuseaddr(true).ok()?;
        probe.bind(address).ok()?;
        Some(Self { number, _claim: claim })
    }
}
